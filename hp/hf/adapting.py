"""The changes that hp makes to transformers. Plain tensors behave as before under all of them."""

import functools

from hp.compat import patches
from hp.hf import caches, experts, masks


@functools.cache
def adapt() -> None:
    patches.before_cache_updates(caches.split)
    patches.around_experts(experts.routing)
    patches.around_masks(masks.preparing, masks.building)
