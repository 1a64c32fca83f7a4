"""The pool on Linux: a fork server, and packet sockets that the workers share."""
