"""Several learners that make each update together, on one host or as shards on several."""
