// Requests in a coding agent's shape: the folder early in the system text, many tools, and long results.

import { functionTool } from "./shop.js";

const [text, count] = [{ type: "string" }, { type: "integer" }];
const USAGE = [
  "Paths are relative to the project's folder, and must stay inside it.",
  "Output longer than two thousand lines is cut, and the last line then says how much is missing.",
  "If it fails, the result starts with the word Error and gives the reason; do not repeat the same call.",
  "Prefer it to a shell command that does the same, because the user can then review what happens.",
];
const tool = (name, purpose, properties) => functionTool(name, [purpose, ...USAGE].join(" "), properties);

export const CODING_TOOLS = [
  tool("read_file", "Reads a text file, with line numbers.", { path: text, limit: count }),
  tool("write_file", "Creates a file or replaces all of it.", { path: text, content: text }),
  tool("edit_file", "Replaces one exact passage in a file.", { path: text, old_text: text, new_text: text }),
  tool("list_folder", "Lists the files and folders in a folder.", { path: text }),
  tool("find_files", "Finds files whose names match a pattern.", { pattern: text }),
  tool("search_text", "Searches the contents of files with a regular expression.", {
    pattern: text,
    path: text,
  }),
  tool("run_command", "Runs a shell command and waits for it.", { command: text, seconds: count }),
  tool("run_tests", "Runs the tests in a file or folder.", { path: text }),
  tool("show_changes", "Shows what has changed since the last commit.", { path: text }),
  tool("commit", "Commits the given files.", { paths: text, message: text }),
  tool("plan", "Replaces the list of steps that the user sees.", { steps: text }),
  tool("ask_user", "Asks the user one question and waits.", { question: text }),
  tool("fetch_page", "Fetches a web page as text.", { url: text }),
  tool("move_file", "Moves or renames a file.", { from: text, to: text }),
  tool("delete_file", "Deletes one file.", { path: text }),
  tool("start_helper", "Hands a task to another agent.", { task: text }),
];

const HABITS = [
  "Read a file before you change it",
  "Keep changes small",
  "Run the tests",
  "Follow the style",
];
const PLACES = ["the source", "the tests", "scripts", "configuration", "documents", "examples"];

export const systemText = (folder) =>
  [
    `You are a coding agent.\nWorking directory: ${folder}`,
    ...PLACES.flatMap((place) =>
      HABITS.map((habit) => `${habit} when you work on ${place}, and say what you did.`),
    ),
  ].join("\n");

/** About `tokens` of a source file, as a tool shows it. */
export const fileText = (name, tokens) =>
  Array.from(
    { length: Math.round(tokens / 30) },
    (_, i) =>
      `${2 * i + 1}\tdef ${name}_${i}(rows):\n${2 * i + 2}\t    return [row for row in rows if row.size > ${7 * i}]`,
  ).join("\n");
