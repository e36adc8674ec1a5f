-- qlc's command line: finds the command, parses its flags, and reports a problem as one message.
local problem = require "host.problem"
local system = require "native.system"

local NAMES = {
  "init", "train", "sweep",
  "compile", "explain", "dump", "diff", "data", "fetch", "eval", "generate", "chat", "export",
  "report", "push", "sync",
}

---@class Flag
---@field name string such as "--json"; its key in the options is "json"
---@field short? string
---@field value? string the value's name in the help; without one the flag is a switch
---@field repeats? boolean collects its values in a list
---@field help string

---@class Command
---@field summary string
---@field operands string[] their names in the help; a last one that ends in "..." may repeat
---@field flags Flag[]
---@field run fun(options: table<string, any>, ...: string): integer? the exit status; nil is 0

---@type Flag
local SET = {
  name = "--set",
  value = "KEY=VALUE",
  repeats = true,
  help = "override a recipe's setting, such as train.global_batch=32",
}

---@param format string
---@param ... any
local function misuse(format, ...)
  error(problem.new(format:format(...), problem.USAGE))
end

---@param name string
---@return Command
local function command_named(name)
  return (require("commands." .. (name == "init" and "start" or name)))
end

---@return string
local function overview()
  local lines = { "usage: qlc COMMAND [ARGUMENTS]", "" }
  for _, name in ipairs(NAMES) do
    lines[#lines + 1] = ("  %-9s %s"):format(name, command_named(name).summary)
  end
  lines[#lines + 1] = "\nqlc COMMAND --help lists a command's flags, and qlc --version names the release.\n"
  return table.concat(lines, "\n")
end

---@param name string
---@param command Command
---@param flags Flag[]
---@return string
local function help(name, command, flags)
  local lines = { ("usage: qlc %s %s [FLAGS]"):format(name, table.concat(command.operands, " ")), "" }
  lines[#lines + 1] = command.summary .. "\n"
  for _, flag in ipairs(flags) do
    local spelling = (flag.short and flag.short .. ", " or "") .. flag.name .. " " .. (flag.value or "")
    lines[#lines + 1] = ("  %-23s  %s"):format(spelling, flag.help)
  end
  return table.concat(lines, "\n") .. "\n"
end

---@param words string[]
---@param flags Flag[]
---@return table<string, any> options
---@return string[] operands
local function parse(words, flags)
  local options, operands, by_spelling = {}, {}, {}
  for _, flag in ipairs(flags) do
    by_spelling[flag.name], by_spelling[flag.short or flag.name] = flag, flag
    options[flag.name:sub(3)] = flag.repeats and {} or nil
  end
  while #words > 0 do
    local word = table.remove(words, 1)
    local spelling, attached = word:match "^(%-%-[^=]+)=(.*)$"
    local flag = by_spelling[spelling or word]
    if flag then
      local value = not flag.value or attached or table.remove(words, 1)
      if not value then
        misuse("%s needs a value: %s %s", word, word, flag.value)
      elseif attached and not flag.value then
        misuse("%s takes no value", spelling)
      elseif flag.repeats then
        table.insert(options[flag.name:sub(3)], value)
      else
        options[flag.name:sub(3)] = value
      end
    elseif word:match "^%-." then
      misuse("unknown flag %s; --help lists the flags", word)
    else
      operands[#operands + 1] = word
    end
  end
  return options, operands
end

---Takes the command's name out of the words; only --set may come before it.
---@param words string[]
---@return string?
local function take_name(words)
  local position = 1
  while words[position] and words[position]:match "^%-%-set" do
    position = position + (words[position] == "--set" and 2 or 1)
  end
  return words[position] and table.remove(words, position)
end

---@param words string[]
---@return integer? status
local function dispatch(words)
  local name = take_name(words)
  if not name then
    io.stderr:write(overview())
    return problem.USAGE
  elseif name == "--help" or name == "-h" or name == "help" then
    return system.print(overview())
  elseif name == "--version" then
    return system.print(("qlc %s\n"):format(system.VERSION))
  end
  local known = name == "judge" -- qlrun's own
  for _, candidate in ipairs(NAMES) do
    known = known or candidate == name
  end
  if not known then
    misuse("unknown command '%s'; the commands are %s", name, table.concat(NAMES, ", "))
  end
  local command = command_named(name)
  local flags = { SET, { name = "--help", short = "-h", help = "show this" } }
  table.move(command.flags, 1, #command.flags, #flags + 1, flags)
  local options, operands = parse(words, flags)
  local repeats = command.operands[#command.operands]:find "%.%.%.$"
  if options.help then
    return system.print(help(name, command, flags))
  elseif #operands < #command.operands or #operands > #command.operands and not repeats then
    misuse("usage: qlc %s %s; --help says more", name, table.concat(command.operands, " "))
  end
  return command.run(options, table.unpack(operands))
end

---@param words string[]
---@return integer status
return function(words)
  local ok, result = xpcall(dispatch, debug.traceback, words)
  if ok then
    return result or 0
  elseif not problem.is(result) then
    error(result, 0)
  end
  ---@cast result +Problem, -integer, -nil
  system.notify(result.message)
  return result.status
end
