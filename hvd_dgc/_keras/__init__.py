"""Everything for TensorFlow and Keras that does not need Horovod."""
