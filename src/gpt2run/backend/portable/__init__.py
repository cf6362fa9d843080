"""Stock TensorFlow ops: float16 under XLA on a GPU, and float32 anywhere."""
