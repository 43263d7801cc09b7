// Chat requests that grow in one direction each: at a usual size, and as large as the limits allow.

const times = (count, make) => Array.from({ length: count }, (_, i) => make(i));
const user = (content) => ({ role: "user", content });
const tool = (name, properties, rest) => ({
  type: "function",
  function: { name, parameters: { type: "object", properties, required: Object.keys(properties), ...rest } },
});
const keyed = (count, make) => Object.fromEntries(times(count, (i) => [`k${i}`, make(i)]));
const withTools = (...tools) => ({ messages: [user("Hi")], tools });
const call = (i) => ({ id: `c${i}`, function: { name: "read", arguments: `{"line": ${i}}` } });
const result = (i) => ({ role: "tool", tool_call_id: `c${i}`, content: "Done." });

/** `make(size, salt)` gives a body. The salt keeps its schemas out of the cache. */
export const HEAVY_REQUESTS = [
  {
    name: "characters",
    usual: 100_000,
    most: 16_000_000,
    make: (size) => ({ messages: [user('if (a < b) { say("so"); }\n'.repeat(size / 32))] }),
  },
  {
    name: "turns",
    usual: 200,
    most: 160_000,
    make: (size) => ({
      messages: times(size, (i) => ({ role: i % 2 ? "user" : "assistant", content: `Turn ${i}.` })),
    }),
  },
  {
    name: "past calls",
    usual: 100,
    most: 50_000,
    make: (size) => ({
      messages: [user("Hi"), { role: "assistant", tool_calls: times(size, call) }, ...times(size, result)],
    }),
  },
  {
    name: "tools",
    usual: 100,
    most: 1024,
    make: (size, salt) =>
      withTools(
        ...times(size, (i) =>
          tool(
            `t${salt}_${i}`,
            keyed(8, (k) => ({ type: "integer", maximum: i + k })),
          ),
        ),
      ),
  },
  {
    name: "properties",
    usual: 100,
    most: 160_000,
    make: (size, salt) =>
      withTools(
        tool(
          `t${salt}`,
          keyed(size, () => ({ type: "string" })),
        ),
      ),
  },
  {
    name: "enum values",
    usual: 1000,
    most: 490_000,
    make: (size, salt) => withTools(tool(`t${salt}`, { choice: { enum: times(size, (i) => `v${i}`) } })),
  },
  {
    name: "definitions",
    usual: 50,
    most: 60_000,
    make: (size, salt) =>
      withTools(
        tool(
          `t${salt}`,
          keyed(size, (i) => ({ type: "array", items: { $ref: `#/$defs/k${i}` } })),
          { $defs: keyed(size, (i) => ({ type: "integer", maximum: i })) },
        ),
      ),
  },
  { name: "wrong items", usual: 200, most: 490_000, make: (size) => ({ messages: times(size, () => ({})) }) },
];
