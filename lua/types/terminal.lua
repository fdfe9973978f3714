---@meta npp.terminal
local terminal = {}

---@param prompt string
---@param complete? fun(before_cursor: string): string?, string? gives text to insert, and to show
---@return string|false|nil line false after Ctrl-C, nil at the end of input
function terminal.read_line(prompt, complete) end

---Reads the history of earlier runs.
---@param path string
function terminal.recall(path) end

---Adds an entry to the history, and to its file if one is given.
---@param text string
---@param path? string
---@return boolean saved
function terminal.remember(text, path) end

---From now on no series of Ctrl-C ends the process.
function terminal.spare_process() end

---While pauses are caught, a first Ctrl-C only asks for one. Drops an earlier request.
---@param wanted boolean
---@return boolean were_caught
function terminal.catch_pauses(wanted) end

---@return boolean
function terminal.wants_pause() end

---Drops a Ctrl-C that nothing has noticed, and ends a series of them.
---@return boolean was_waiting
function terminal.forget_interrupts() end

return terminal
