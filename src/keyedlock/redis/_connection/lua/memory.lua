-- Return INFO's section on memory, or nothing if this user may not read it. Managed services often refuse CONFIG.
-- KEYS[1]  any key of a shard, if given. It only takes the call to that shard's master.
-- include: may_run
return may_run("INFO", "memory") and redis.call("INFO", "memory")
