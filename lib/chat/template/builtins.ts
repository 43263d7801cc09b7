// What real templates use of Python's Jinja and @huggingface/jinja lacks or does otherwise.

import { type Notation, SPACED_JSON, writeValue } from "../../json.js";
import {
  asExact,
  elements,
  isDict,
  isList,
  isMissing,
  isString,
  make,
  NONE,
  pythonText,
  UNDEFINED,
  type Value,
} from "./values.js";

/** Returns nothing to leave the call to the package. */
type Builtin = (self: Value, args: Value[], named: Map<string, Value>) => Value | undefined;

const isTrue = (value: Value | undefined): boolean => value?.__bool__().value ?? false;
const onText =
  (change: (text: string) => string): Builtin =>
  (self) =>
    make.string(change(pythonText(self)));

function strip(sides: "left" | "right" | "both"): Builtin {
  return (self, [characters]) => {
    const text = pythonText(self);
    const drops = (c: string): boolean => (isString(characters) ? characters.value.includes(c) : !c.trim());
    let [start, end] = [0, text.length];
    while (sides !== "right" && start < end && drops(text.charAt(start))) start++;
    while (sides !== "left" && start < end && drops(text.charAt(end - 1))) end--;
    return make.string(text.slice(start, end));
  };
}

function extreme(sign: number): Builtin {
  return (self) =>
    elements(self).toSorted((a, b) => sign * (Number(a.value) - Number(b.value)))[0] ?? UNDEFINED;
}

function format(placeholder: RegExp): Builtin {
  return (self, args, named) => {
    let next = 0;
    const fill = (_: string, key: string): string =>
      pythonText(named.get(key) ?? args[key ? Number(key) : next++]);
    return make.string(pythonText(self).replace(placeholder, fill));
  };
}

function join(separator: Value | undefined, items: Value | undefined): Value {
  return make.string(
    elements(items ?? UNDEFINED)
      .map(pythonText)
      .join(pythonText(separator)),
  );
}

const toJson: Builtin = (self, _, named) => {
  const [comma, colon] = elements(named.get("separators") ?? NONE).map(pythonText);
  const indent = " ".repeat(Number(named.get("indent")?.value ?? 0));
  const notation: Notation = {
    ...SPACED_JSON,
    indent,
    comma: comma ?? (indent ? "," : ", "),
    colon: colon ?? ": ",
  };
  const text = writeValue(asExact(self, isTrue(named.get("sort_keys"))), notation);
  const escaped = (c: string): string => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return make.string(isTrue(named.get("ensure_ascii")) ? text.replace(/[\u007f-\uffff]/g, escaped) : text);
};

const length: Builtin = (self) => (isMissing(self) ? make.integer(0) : undefined);

const emptyIfMissing: Builtin = (self) => (isMissing(self) ? make.list([]) : undefined);

const sortItems: Builtin = (self) => {
  if (!isDict(self)) return make.list([]);
  if (!self.hasNumberKeys) return undefined;
  const items = [...self.value].sort(([a], [b]) => Number(a) - Number(b));
  return make.list(items.map(([key, value]) => make.list([make.integer(Number(key)), value])));
};

export const FILTERS: Map<string, Builtin> = new Map<string, Builtin>([
  ["tojson", toJson],
  ["string", onText((text) => text)],
  ["upper", onText((text) => text.toUpperCase())],
  ["lower", onText((text) => text.toLowerCase())],
  ["trim", strip("both")],
  ["format", format(/%()[sd]/g)],
  ["length", length],
  ["list", (self) => make.list([...elements(self)])],
  ["first", (self) => elements(self)[0] ?? UNDEFINED],
  ["last", (self) => elements(self).at(-1) ?? UNDEFINED],
  ["min", extreme(1)],
  ["max", extreme(-1)],
  ["join", (self, [separator], named) => join(separator ?? named.get("d"), self)],
  ["items", (self) => (isDict(self) ? undefined : make.list([]))],
  ["dictsort", sortItems],
  ["selectattr", emptyIfMissing],
  ["rejectattr", emptyIfMissing],
  [
    "map",
    (self, [name, ...args]) => {
      const filter = FILTERS.get(pythonText(name));
      return filter && make.list(elements(self).map((item) => filter(item, args, new Map()) ?? item));
    },
  ],
]);

function onList(change: (list: Value[], argument: Value | undefined) => Value | undefined): Builtin {
  return (self, [argument]) => (isList(self) ? (change(self.value, argument) ?? NONE) : undefined);
}

export const METHODS = new Map<string, Builtin>([
  ["strip", strip("both")],
  ["lstrip", strip("left")],
  ["rstrip", strip("right")],
  ["format", format(/\{(\w*)\}/g)],
  ["join", (self, [items]) => join(self, items)],
  ["find", (self, [part]) => make.integer(pythonText(self).indexOf(pythonText(part)))],
  [
    "items",
    (self) =>
      isDict(self) ? make.list([...self.value].map(([k, v]) => make.list([make.string(k), v]))) : undefined,
  ],
  ["append", onList((list, item) => void list.push(item ?? NONE))],
  ["pop", onList((list, index) => list.splice(Number(index?.value ?? -1), 1)[0])],
]);

/** Operators on values that Python allows, or that clients' data makes likely. */
export function operate(operator: string, left: Value, right: Value): Value | undefined {
  if (operator === "~" || (operator === "+" && (isString(left) || isString(right)))) {
    return make.string(pythonText(left) + pythonText(right));
  }
  const equal = (a: Value, b: Value): boolean =>
    isList(a) || isDict(a) ? pythonText(a) === pythonText(b) && !isString(b) : a.value === b.value;
  if (operator === "==" || operator === "!=") return make.boolean(equal(left, right) === (operator === "=="));
  if (
    (operator === "in" || operator === "not in") &&
    !(isString(left) && (isString(right) || isDict(right)))
  ) {
    return make.boolean(
      (isList(right) && right.value.some((item) => equal(item, left))) === (operator === "in"),
    );
  }
  if (operator === "*" && isString(left))
    return make.string(left.value.repeat(Math.max(0, Number(right.value))));
  return undefined;
}
