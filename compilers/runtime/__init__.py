"""Fork servers, pools, tasks, limits and caches. Nothing here knows of graphs."""
