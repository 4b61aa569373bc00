"""The harness around every recipe's steps: it reads the inputs, loads the models, runs the loop and exports."""
