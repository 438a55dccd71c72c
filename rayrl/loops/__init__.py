"""The built-in loops. They use only the public names of `rayrl.Session`."""
