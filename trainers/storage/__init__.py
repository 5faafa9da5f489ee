"""What is kept on a disk, in a bucket or on the Hub: checkpoints, stored models and exports."""
