"""`serve`: a model server that speaks TensorFlow Serving's protocols, and applies updates in place.

`rest.py` and `grpc_services.py` turn requests into arrays, and `service.py` has them answered. The
packages that it needs are the extra `serve`. Nothing but its command imports it.
"""
