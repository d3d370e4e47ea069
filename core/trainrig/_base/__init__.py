"""What every other package needs: errors, secrets, signals, terminal output and a stopwatch."""
