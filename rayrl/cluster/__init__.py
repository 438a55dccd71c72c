"""The controller's side of Ray: connecting, placing actors, calling them and replacing them."""
