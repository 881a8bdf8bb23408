"""The networks for the paper's task: clean, bicubically downsampled depth at one scale factor."""
