import { Environment } from "@huggingface/jinja";
import { type Exact, type Notation, NumberText, SPACED_JSON, writeValue } from "../../json.js";

/** A value of @huggingface/jinja, whose classes the package does not export. */
export interface Value<T = unknown> {
  type: string;
  value: T;
  /** A number's own text. */
  text?: string;
  /** A dict's keys are stored as text. */
  hasNumberKeys?: boolean;
  __bool__(): Value<boolean>;
}

export type Callable = (args: Value[]) => Value;

function maker<T>(
  sample: unknown,
  instance = new Environment().set("sample", sample),
): (value: T) => Value<T> {
  const Class: new (value: T) => Value<T> = instance.constructor;
  return (value) => new Class(value);
}

export const make = {
  string: maker<string>(""),
  integer: maker<number>(1),
  float: maker<number>(0.5),
  boolean: maker<boolean>(true),
  list: maker<Value[]>([]),
  dict: maker<Map<string, Value>>({}),
  namespace: maker<Map<string, Value>>({}, new Environment().lookupVariable("namespace").value([])),
  function: maker<Callable>(() => {}),
};
export const NONE: Value = maker<null>(null)(null);
export const UNDEFINED: Value = maker<undefined>(undefined)(undefined);

export const isString = (v: Value | undefined): v is Value<string> => v?.type === "StringValue";
export const isList = (v: Value | undefined): v is Value<Value[]> => Array.isArray(v?.value);
export const isDict = (v: Value | undefined): v is Value<Map<string, Value>> => v?.value instanceof Map;
export const isUndefined = (v: Value | undefined): boolean => !v || v.type === "UndefinedValue";
export const isMissing = (v: Value | undefined): boolean => isUndefined(v) || v?.type === "NullValue";

export function fromExact(value: Exact): Value {
  if (value === null) return NONE;
  if (typeof value === "string") return make.string(value);
  if (typeof value === "boolean") return make.boolean(value);
  if (Array.isArray(value)) return make.list(value.map(fromExact));
  if (value instanceof Map)
    return make.dict(new Map(Array.from(value, ([key, item]) => [key, fromExact(item)])));
  return Object.assign((/[.eE]/.test(value.text) ? make.float : make.integer)(Number(value.text)), value);
}

export function asExact(value: Value, sortKeys = false): Exact {
  const inner = value.value;
  if (typeof inner === "number") return new NumberText(value.text ?? String(value));
  if (typeof inner === "string" || typeof inner === "boolean") return inner;
  if (isList(value)) return value.value.map((item) => asExact(item, sortKeys));
  if (!isDict(value)) return null;
  const entries = sortKeys ? [...value.value].sort(([a], [b]) => (a < b ? -1 : 1)) : [...value.value];
  return new Map(entries.map(([key, item]) => [key, asExact(item, sortKeys)]));
}

const PYTHON_REPR: Notation = {
  ...SPACED_JSON,
  true: "True",
  false: "False",
  null: "None",
  string(text) {
    const quoted = JSON.stringify(text);
    if (text.includes("'") && !text.includes('"')) return quoted;
    return `'${quoted.slice(1, -1).replace(/\\.|'/g, (found) => (found === "'" ? "\\'" : found === '\\"' ? '"' : found))}'`;
  },
};

/** Python's `str`, which is what the model saw in training. */
export function pythonText(value: Value | undefined): string {
  if (!value || isUndefined(value)) return "";
  return isString(value) ? value.value : writeValue(asExact(value), PYTHON_REPR);
}

/** What a `for` loop would go through. */
export function elements(value: Value): Value[] {
  if (isList(value)) return value.value;
  if (isDict(value)) return [...value.value.keys()].map(make.string);
  return isString(value) ? [...value.value].map(make.string) : [];
}
