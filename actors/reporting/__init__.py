"""Makes the pages of `repertory report` and `repertory dashboard`, from the files in run directories."""
