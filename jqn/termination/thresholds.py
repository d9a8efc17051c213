"""The thresholds that several tests of verification share."""

# A quantity is significant from this many times its noise on.
SIGNIFICANCE = 4
# A decrease of at most this fraction of f is negligible beside it.
NEGLIGIBLE_FRACTION = 0.01
# The scaled length of a step beyond the reach of a quadratic model.
FAR_STEP = 0.25
