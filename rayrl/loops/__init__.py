"""The training loops. They know actors only as the fleets of `rayrl.cluster`."""
