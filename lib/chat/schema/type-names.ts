export const JSON_TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"] as const;
type JsonType = (typeof JSON_TYPES)[number];

/** What schemas that were generated from another language's types say instead. */
const SPELLINGS: Record<JsonType, RegExp> = {
  array: /^(array|list|tuple|set|sequence|vec|slice|arraylist)\b|^\[\]|\[\]$/,
  object: /^(object|dict|dictionary|map|mapping|hashmap|hashtable|record|struct)\b/,
  string: /^(string|str|text|char|date|datetime|uuid)$/,
  number: /^(number|float(32|64)?|f32|f64|double|decimal)$/,
  integer: /^(integer|u?int(8|16|32|64)?|[iu](8|16|32|64|size)|long|short|byte|bigint)$/,
  boolean: /^bool(ean)?$/,
  null: /^(null|none|nonetype|nil)$/,
};
const ANYTHING = /^(any|unknown|json|interface ?\{\}|type_unspecified|)$/;

/** The types that a name, or a union of names, stands for. Undefined if one is unknown. */
export function typesNamed(spelling: string): JsonType[] | undefined {
  const text = spelling.trim().toLowerCase();
  const [, wrapper, inner] = /^(?:typing\.)?(optional|option|union)[[<](.*)[\]>]$/.exec(text) ?? [];
  // Commas inside brackets separate a container's own parameters.
  const union = inner === undefined ? text : `${inner}${wrapper === "union" ? "" : ",null"}`;
  const names = union.replace(/(?<=\w)[[<].+[\]>]/, "").split(/ ?(?:[,|]| or ) ?/);
  const types = names.flatMap((name) => {
    if (name === "optional") return [];
    if (ANYTHING.test(name)) return JSON_TYPES;
    return JSON_TYPES.findLast((type) => SPELLINGS[type].test(name));
  });
  return types.every((type) => type !== undefined) && types.length > 0 ? [...new Set(types)] : undefined;
}
