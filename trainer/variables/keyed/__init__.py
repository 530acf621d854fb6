"""Tables with a row for each key, made of TensorFlow's stock ops."""
