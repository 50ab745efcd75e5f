"""One paged cache, scheduler, runner and sampler. It knows nothing of HTTP, or of `generate`'s arguments."""
