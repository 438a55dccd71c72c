"""What runs in the process of every actor and learner: its logs, its heartbeat and how it finds its peers."""
