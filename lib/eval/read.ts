import { readdir, readFile, stat } from "node:fs/promises";
import { basename, dirname, extname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { LlamaloopError, messageOf } from "../errors.js";
import { parseJson } from "../json.js";
import { decodeText } from "../text.js";
import { bfclTasks, isBfclCase } from "./bfcl.js";
import type { Task } from "./task.js";
import { ownTasks } from "./task-file.js";

export const BUILT_IN_TASKS = fileURLToPath(new URL("../../eval", import.meta.url));

/** One JSON value, or one on each line. */
async function readValues(path: string): Promise<unknown[]> {
  const text = decodeText(await readFile(path));
  const lines = text.split("\n").filter((line) => line.trim());
  return lines.every((line) => /^\{.*\}\s*$/.test(line)) ? lines.map(parseJson) : [parseJson(text)];
}

async function tasksOfFile(path: string): Promise<Task[]> {
  const values = await readValues(path);
  const name = basename(path, extname(path));
  if (isBfclCase(values[0]))
    return bfclTasks(values, () => readValues(join(dirname(path), "possible_answer", basename(path))));
  if (values.length === 0) throw new Error("it is empty");
  return values.flatMap((value, i) => ownTasks(values.length > 1 ? `${name}-${i + 1}` : name, value));
}

/** The tasks of a file, or of a folder's JSON files. */
export async function readTasks(path: string): Promise<Task[]> {
  try {
    if (!(await stat(path)).isDirectory()) return await tasksOfFile(path);
    const names = (await readdir(path)).filter((name) => /^[^.].*\.jsonl?$/i.test(name)).sort();
    if (names.length === 0) throw new Error("it holds no JSON file");
    return (await Promise.all(names.map((name) => readTasks(join(path, name))))).flat();
  } catch (cause) {
    if (cause instanceof LlamaloopError && cause.details.cause) throw cause;
    throw new LlamaloopError("invalid_request", `cannot read tasks from ${path}: ${messageOf(cause)}`, {
      cause,
    });
  }
}
