"""What every route needs of HTTP: the socket, the guards, bodies, streams and the log."""
