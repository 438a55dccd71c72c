"""What runs a loop: its calls, the rollouts behind them, evaluation, checkpoints and recovery."""
