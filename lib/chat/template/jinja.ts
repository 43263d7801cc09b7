import { Environment, Interpreter, Template } from "@huggingface/jinja";
import { toExact } from "../../json.js";
import { FILTERS, METHODS, operate } from "./builtins.js";
import { elements, fromExact, isDict, isString, make, pythonText, UNDEFINED, type Value } from "./values.js";

/** The parts of the package's syntax tree that are looked at here, and four nodes of our own. */
type Node =
  | { type: "Known"; value: Value }
  | { type: "Print" | "Iterate" | "Assignable"; of: Node }
  | { type: "Identifier" | "StringLiteral"; value: string }
  | { type: "ObjectLiteral"; value: Map<Node, Node> }
  | { type: "KeywordArgumentExpression"; key: { value: string }; value: Node }
  | { type: "FilterExpression"; operand: Node; filter: Node }
  | { type: "CallExpression"; callee: Node; args: Node[] }
  | { type: "MemberExpression"; object: Node; property: Node; computed: boolean }
  | { type: "BinaryExpression"; operator: { value: string }; left: Node; right: Node }
  | { type: "TestExpression"; operand: Node; negate: boolean; test: { value: string } }
  | { type: "SelectExpression"; lhs: Node }
  | { type: "Set"; assignee: Node }
  | { type: "For"; iterable: Node }
  | { type: "SliceExpression" };

interface Scope {
  setVariable(name: string, value: Value): void;
  set(name: string, value: unknown): void;
}

const Base: new (scope: Scope) => { evaluate(node: Node | undefined, scope: Scope): Value } = Interpreter;
const known = (value: Value): Node => ({ type: "Known", value });

class PythonInterpreter extends Base {
  override evaluate(node: Node | undefined, scope: Scope): Value {
    const of = (child: Node): Value => this.evaluate(child, scope);
    switch (node?.type) {
      case "Known":
        return node.value;
      case "Print":
        return make.string(pythonText(of(node.of)));
      case "Iterate":
        return make.list(elements(of(node.of)));
      case "Assignable": {
        const target = of(node.of);
        return isDict(target) ? make.namespace(target.value) : target;
      }
      case "ObjectLiteral": {
        const entries = [...node.value].map(([key, value]) => [of(key), of(value)] as const);
        const dict = make.dict(new Map(entries.map(([key, value]) => [pythonText(key), value])));
        return Object.assign(dict, { hasNumberKeys: entries.some(([key]) => typeof key.value === "number") });
      }
      case "FilterExpression": {
        const operand = of(node.operand);
        const call = node.filter.type === "CallExpression" ? node.filter : { callee: node.filter, args: [] };
        const filter = call.callee.type === "Identifier" ? FILTERS.get(call.callee.value) : undefined;
        const result = filter?.(operand, ...this.#arguments(call.args, scope));
        return result ?? super.evaluate({ ...node, operand: known(operand) }, scope);
      }
      case "CallExpression": {
        const { callee } = node;
        if (callee.type !== "MemberExpression" || callee.computed || callee.property.type !== "Identifier")
          break;
        const self = of(callee.object);
        const result = METHODS.get(callee.property.value)?.(self, ...this.#arguments(node.args, scope));
        return result ?? super.evaluate({ ...node, callee: { ...callee, object: known(self) } }, scope);
      }
      case "MemberExpression": {
        if (!node.computed || node.property.type === "SliceExpression") break;
        const [object, key] = [of(node.object), of(node.property)];
        if (isDict(object)) return object.value.get(pythonText(key)) ?? UNDEFINED;
        return super.evaluate({ ...node, object: known(object), property: known(key) }, scope);
      }
      case "BinaryExpression": {
        if (node.operator.value === "and" || node.operator.value === "or") break;
        const [left, right] = [of(node.left), of(node.right)];
        const result = operate(node.operator.value, left, right);
        return result ?? super.evaluate({ ...node, left: known(left), right: known(right) }, scope);
      }
      case "TestExpression": {
        if (node.test.value !== "iterable") break;
        const operand = of(node.operand);
        return make.boolean(
          (isString(operand) || isDict(operand) || Array.isArray(operand.value)) !== node.negate,
        );
      }
    }
    return super.evaluate(node, scope);
  }

  #arguments(nodes: Node[], scope: Scope): [Value[], Map<string, Value>] {
    const positional: Value[] = [];
    const named = new Map<string, Value>();
    for (const node of nodes) {
      if (node.type === "KeywordArgumentExpression")
        named.set(node.key.value, this.evaluate(node.value, scope));
      else positional.push(this.evaluate(node, scope));
    }
    return [positional, named];
  }
}

const BLOCKS = ["body", "alternate", "defaultBlock"] as const;
type Block = Node & { [Name in (typeof BLOCKS)[number]]?: Block[] };

/** Makes `{{ value }}` print as Python does, a loop go over anything, and `set` change a dict. */
function instrument(node: Block): Block {
  if (node.type === "For") {
    const { iterable } = node;
    if (iterable.type === "SelectExpression") iterable.lhs = { type: "Iterate", of: iterable.lhs };
    else node.iterable = { type: "Iterate", of: iterable };
  }
  if (node.type === "Set" && node.assignee.type === "MemberExpression") {
    node.assignee.object = { type: "Assignable", of: node.assignee.object };
  }
  for (const name of BLOCKS) if (node[name]) node[name] = node[name].map(instrument);
  return /^(Identifier|Ternary|\w+Expression)$/.test(node.type) ? { type: "Print", of: node } : node;
}

// The package sets up its globals only inside `Template.render`.
const viaPackage = (source: string, variables: Record<string, unknown>): string =>
  new Template(source).render(variables);

/** A chat template that renders as it does under Python's Jinja. */
export class Jinja {
  readonly #program: Node;

  constructor(readonly source: string) {
    // Python's Jinja reads every kind of line break as LF.
    this.#program = instrument(new Template(source.replace(/\r\n?/g, "\n")).parsed);
  }

  render(variables: Record<string, unknown>): string {
    const scope: Scope = new Environment();
    const globals = { true: true, false: false, none: null, True: true, False: false, None: null };
    for (const [name, value] of Object.entries({ ...variables, ...globals })) {
      if (value !== undefined) scope.setVariable(name, fromExact(toExact(value)));
    }
    const define = (name: string, body: (args: Value[]) => Value): void =>
      scope.setVariable(name, make.function(body));
    define("raise_exception", ([message]) => {
      throw new Error(pythonText(message));
    });
    define("strftime_now", ([format]) =>
      make.string(viaPackage("{{ strftime_now(f) }}", { f: pythonText(format) })),
    );
    define("range", (args) => {
      const [start = 0, stop = 0, step = 1] = [
        ...(args.length === 1 ? [0] : []),
        ...args.map((n) => Number(n.value)),
      ];
      return make.list(
        Array.from({ length: Math.ceil((stop - start) / step) }, (_, i) => make.integer(start + i * step)),
      );
    });
    return pythonText(new PythonInterpreter(scope).evaluate(this.#program, scope));
  }
}
