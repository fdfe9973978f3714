-- Writes a tiny model, and text.txt beside it: model.lua FOLDER
package.path = "tests/?.lua;" .. package.path
local files = require "npp.files"

files.copy(require("support.tiny").with_tokenizer(), arg[1])
files.write(arg[1] .. "/text.txt", ("A line of text to learn.\n"):rep(16))
