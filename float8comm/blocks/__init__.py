"""FP8 codes with a grid of scales, as a ``Float8CommTensor`` stores them."""
