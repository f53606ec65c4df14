"""`check_grad` and `check_races`, and the instrumented programs behind them."""
