"""What every recipe does around its steps: read the inputs, load the models, run the loop and export."""
