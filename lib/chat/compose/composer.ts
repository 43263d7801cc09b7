import { Vocabulary, type VocabularySeed } from "../../engine/vocabulary.js";
import { dialectAt } from "../dialects/catalog.js";
import { replyGrammar } from "../grammar.js";
import { Lark } from "../lark.js";
import { mapSchemas, type PortablePlan, type SchemaTraits } from "../plan.js";
import { salvagedSchemas, scalarSchemas, ValueSchema, violation } from "../schema/schema.js";
import type { SchemaSource } from "../schema/source.js";
import { jsonRule } from "../schema/value-grammar.js";
import { ChatTemplate, type SpecialTokens, type TemplateSeed } from "../template/template.js";
import { Renderer } from "./renderer.js";

/** What another thread needs to build the same composer. */
export interface ComposerSeed {
  vocabulary: VocabularySeed;
  contextTokens: number;
  template: TemplateSeed | undefined;
}

/**
 * All the work whose length a client's input or a model's template decides. Each method takes and
 * gives plain data and changes nothing, so it can be cut off and run again on another thread.
 */
export class Composer extends Renderer {
  static from({ vocabulary, contextTokens, template }: ComposerSeed): Composer {
    return new Composer(
      Vocabulary.from(vocabulary),
      contextTokens,
      template && new ChatTemplate(...template),
    );
  }

  probe(source: string, specialTokens: SpecialTokens): TemplateSeed {
    return new ChatTemplate(source, specialTokens).seed;
  }

  /** `traits` is in the order of `mapSchemas`. */
  grammar(portable: PortablePlan): { lark: string; traits: SchemaTraits[] } {
    const dialect = dialectAt(portable.dialect);
    const schemas: ValueSchema[] = [];
    const plan = mapSchemas({ ...portable, dialect }, (source, i) => {
      schemas[i] = new ValueSchema(source);
      return schemas[i];
    });
    // Writing the grammar is what finds out whether it enforces a schema.
    const lark = replyGrammar(plan, this.vocabulary);
    const traits = schemas.map((schema) => ({
      isEnforced: schema.isEnforced,
      types: dialect.codec.argumentTypes?.(schema.loosened()),
    }));
    return { lark, traits };
  }

  /** A grammar for each keyword of `source` that llguidance might refuse, by its key in `refused`. */
  keywordGrammars(source: SchemaSource): [key: string, lark: string][] {
    return Array.from(scalarSchemas(source), ([key, node]) => {
      const lark = new Lark(this.vocabulary);
      return [key, lark.finish(jsonRule(lark, node, node))];
    });
  }

  salvaged(source: SchemaSource): SchemaSource[] {
    return salvagedSchemas(source);
  }

  violation(source: SchemaSource, json: string): string | undefined {
    return violation(source, json);
  }
}
