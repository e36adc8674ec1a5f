-- What qlc train and qlc sweep share: the flags that reach qlrun, and the commands that carry them.
local files = require "native.files"
local problem = require "host.problem"

local launching = {}

---@type Flag[]
launching.FLAGS = {
  { name = "--output", value = "DIR", help = "write here instead of the recipe's output" },
  { name = "--stop-after", value = "STEP", help = "save and exit with status 75 after this step" },
  { name = "--extend", help = "go on from the output's last state, to another length" },
  { name = "--restart", help = "discard the output's run; its adapter stays until the new one is whole" },
  { name = "--rehearse", help = "run all ranks on one GPU of any kind" },
  { name = "--timeout", value = "SECONDS", help = "end the job if a rank or a reward stalls this long" },
  { name = "--reward", value = "NAME=COMMAND", repeats = true, help = "run this shell command for a reward" },
}

---@param recipe Recipe
---@param options table<string, any>
---@return string
function launching.output(recipe, options)
  if options.output == "" then
    error(problem.new("--output needs a folder", problem.USAGE))
  end
  return options.output or recipe.settings.output
end

---@param program "qlc"|"qlrun" of this installation
---@param output string
---@param options table<string, any>
---@param words string[] that come first
---@return string[]
function launching.command(program, output, options, words)
  local command = { files.join(files.folder(files.absolute "/proc/self/exe"), program), table.unpack(words) }
  for _, flag in ipairs(launching.FLAGS) do
    local value = flag.name == "--output" and output or options[flag.name:sub(3)]
    for _, each in ipairs(flag.repeats and value or { value }) do
      command[#command + 1] = flag.name .. (flag.value and "=" .. each or "")
    end
  end
  return command
end

return launching
