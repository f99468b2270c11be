"""The models, which map features to class scores and are independent of the kind of supervision."""
