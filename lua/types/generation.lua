---@meta
-- The parts of npp.core that generation and chat templates use.
-- luacheck: ignore 241

---@class npp.core
local core = {}

---@param code integer
---@return string category as in "Lu"
function core.unicode_category(code) end

---@param code integer
---@param case string "lower", "upper" or "title"
---@return string
function core.unicode_case(code, case) end

---@class npp.core.LogitChanges
---@field biases? table<integer, number> by id; minus infinity bans a token
---@field penalties? table<integer, number> by id; applied after the biases
---@field forced? integer[] the only ids that may come, each with a bias of plus infinity

---@param logits string finite f32 [rows, vocabulary]
---@param row integer from 1
---@param vocabulary integer
---@param renormalize boolean whether the scores are to be log-probabilities after the changes too
---@param changes npp.core.LogitChanges made to the log-probabilities
---@param most integer
---@return integer[] ids the best first, with none that is banned
---@return number[] scores
function core.best_tokens(logits, row, vocabulary, renormalize, changes, most) end

---@param logits string finite f32 [rows, vocabulary]
---@param row integer from 1
---@param vocabulary integer
---@param settings table the fields of NppSampling
---@param changes npp.core.LogitChanges
---@param key? integer random bits
---@return any id nil if no token is allowed; without a key, the probabilities by id
function core.sample(logits, row, vocabulary, settings, changes, key) end
