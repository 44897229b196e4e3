"""Ports for the servers that tests start."""

import socket

_reservations = []


def reserve_port():
    """A socket that is bound but does not listen keeps other tests' connections off the port."""
    _reservations.append(reservation := socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("", 0))
    return reservation.getsockname()[1]
