"""Learning rates as functions of a scheduler's position."""

from math import cos, pi


def cosine(length, warm_up=4, floor=0.0):
    def rate(at):
        if at < warm_up:
            return at / warm_up
        return floor + (1 - floor) * (1 + cos(pi * (at - warm_up) / (length - warm_up))) / 2

    return rate


def line(length, floor=0.0):
    return lambda at: max(floor, 1 - (1 - floor) * at / length)
