"""What `rayrl check` and `rayrl train` find out before an actor starts."""
