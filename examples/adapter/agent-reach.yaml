tools:
  - name: cache_stats
    description: Hits, misses, memory and other statistics of the cache
    executor: {type: memcached_stats, url: "memcached://127.0.0.1:11211"}
