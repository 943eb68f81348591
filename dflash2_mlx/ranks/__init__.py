"""One model on several Macs. Each process is a rank, and rank 0 decides everything."""
