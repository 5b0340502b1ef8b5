"""Usage totals, prices, cache miss classification and cache replay over stored calls."""
