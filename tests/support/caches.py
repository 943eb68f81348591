"""A look into the caches that a target holds, which the product itself never takes."""


def caches_of(prefix):
    return caches_in(prefix.target, prefix.cache)


def caches_in(target, cache):
    return target._caches[cache]
