"""What the file commands share. They reach the cluster through its public Python API only."""
