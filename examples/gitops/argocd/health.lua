-- Argo CD's health check for every Shardwright kind that has a status.

---@class Condition
---@field type string
---@field status string
---@field reason string
---@field message string?

---@class Resource
---@field metadata {generation: integer}
---@field status {observedGeneration: integer, conditions: Condition[]?}?

---@type Resource
local resource = obj ---@diagnostic disable-line: undefined-global

local status = resource.status
if status == nil or status.observedGeneration ~= resource.metadata.generation then
  return { status = "Progressing", message = "the operator has yet to take in this spec" }
end

---@type table<string, Condition?>
local conditions = {}
for _, condition in ipairs(status.conditions or {}) do
  conditions[condition.type] = condition
end

---@param name string
---@param value string
---@return boolean
local function is(name, value)
  local condition = conditions[name]
  return condition ~= nil and condition.status == value
end

local ready = conditions.Ready or { reason = "", message = "" }
local holds = { UpdateHeld = true, WaitingForWindow = true, CutOverHeld = true, Paused = true, OlderAgent = true }
local health = "Progressing"
-- A leader that is up and still refuses writes will not mend by waiting.
local refuses = is("Writable", "False") and is("Healthy", "True")
if ready.reason == "Stopped" then
  health = "Suspended"
elseif is("Stalled", "True") or ready.reason == "NoSafeLeader" or refuses then
  health = "Degraded"
elseif is("Ready", "True") then
  health = "Healthy"
elseif holds[ready.reason] then
  -- A hold must not hide an outage.
  health = is("Healthy", "False") and ready.reason ~= "Paused" and "Degraded" or "Suspended"
end
return { status = health, message = ready.message }
