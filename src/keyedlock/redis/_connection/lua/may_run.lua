-- A command that is refused would show in the ACL log, and asking about one that was renamed raises.
local function may_run(...)
  local is_known, is_allowed = pcall(redis.acl_check_cmd, ...)
  return is_known and is_allowed
end
