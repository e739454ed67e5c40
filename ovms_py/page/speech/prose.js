// What there is to say of a reply, sentence by sentence as it streams: its words, without code and Markdown's marks.

const LONGEST = 400; // characters. Text without an end of sentence is cut at about this length
const SENTENCES = new Intl.Segmenter(undefined, { granularity: "sentence" });
// The segmenter also ends a sentence at an initial, a title, the number of a list's item, and inside an address.
const NO_END = /(^[\s#*]*\d+|(^|\s)(\p{Lu}|Mrs?|Ms|Dr|Prof|St|vs|e\.g|i\.e))\.\s*$|[!-~]$/u;
const OPEN_MARKUP = /^[^`]*(`[^`]*`[^`]*)*`[^`]*$|\[[^\]]*$/;
const FENCE = /^[\s>]*(?:(?:[-*+]|\d+\.)\s+)?(`{3,}(?!.*`)|~{3,})/;
// Reasoning and calls that the server's parser did not take out of the text.
const TAG = /<(\w*(?:think|reason|tool|function)\w*)[^<>]*>/;
const DATA = /^\s*([{}]|\[\s*\{|"[^"]*"\s*:|<[/!a-z])/i; // a line of JSON or HTML
const WORD = /^[\p{L}\p{N}\p{Sc}_.,:%°-]+$/u; // a name or a number in backticks, which its sentence needs

export class Prose {
  #line = ""; // what has not been given out of the current line
  #end = null; // inside code or a tag: the pattern that ends it
  #isBegun = false; // whether some of that line was given out

  /** Gives the sentences that `text` completes. */
  add(text) {
    const [first, ...others] = text.split("\n");
    const sentences = [];
    this.#line += first;
    for (const line of others) {
      sentences.push(...this.endLine());
      this.#line = line;
    }
    return [...sentences, ...this.#take(false)];
  }

  /** Gives what was held back, as more might have followed. */
  endLine() {
    const sentences = this.#take(true);
    this.#line = "";
    this.#isBegun = false;
    return sentences;
  }

  #take(isWhole) {
    const sentences = [];
    for (;;) {
      if (this.#end) {
        const end = this.#end.exec(isWhole ? `${this.#line}\n` : this.#line);
        if (!end) return sentences;
        [this.#line, this.#end] = [this.#line.slice(end.index + end[0].length), null];
      }
      const fence = !this.#isBegun && FENCE.exec(this.#line);
      if (fence) {
        if (isWhole) this.#end = new RegExp(`^[\\s>]*${fence[1]}+\\s*\\n`);
        return sentences;
      }
      const tag = TAG.exec(this.#line);
      if (!tag || OPEN_MARKUP.test(this.#line.slice(0, tag.index))) break;
      const after = this.#line.slice(tag.index + tag[0].length);
      this.#line = this.#line.slice(0, tag.index);
      sentences.push(...this.#split(true));
      [this.#line, this.#end] = [after, new RegExp(`</${tag[1]}>`)];
    }
    return [...sentences, ...this.#split(isWhole)];
  }

  #split(isWhole) {
    if (!this.#isBegun && DATA.test(this.#line)) return [];
    const sentences = [];
    let start = 0;
    for (const { index } of SENTENCES.segment(this.#line)) {
      const sentence = this.#line.slice(start, index);
      if (!sentence || NO_END.test(sentence) || OPEN_MARKUP.test(sentence)) continue;
      sentences.push(sentence);
      start = index;
    }
    this.#line = this.#line.slice(start);
    while (this.#line.length > LONGEST || (isWhole && this.#line)) {
      const space = this.#line.length > LONGEST ? this.#line.lastIndexOf(" ", LONGEST) : -1;
      sentences.push(this.#line.slice(0, space > 0 ? space : LONGEST));
      this.#line = this.#line.slice(sentences.at(-1).length);
    }
    this.#isBegun ||= sentences.length > 0;
    return sentences.map(plain).filter((sentence) => /[\p{L}\p{N}]/u.test(sentence));
  }
}

export const hasProse = (text) => new Prose().add(`${text}\n`).length > 0;

function plain(markdown) {
  return markdown
    .replace(/(`+)(.*?)\1/g, (_, marks, code) => (WORD.test(code) ? code : ""))
    .replace(/!?\[([^\]]*)\]\([^)]*\)/g, "$1")
    .replace(/https?:\/\/(?:www\.)?([^\s/]*)(?:\S*[^\s.,;:!?)])?/g, "$1")
    .replace(/^\s*(?:(?:#+|>|[-*+•])\s+)+/, "")
    .replace(/(?<![\p{L}\p{N}*_])[*_]+(?=[^\s*_])|(?<=[^\s*_])[*_]+(?![\p{L}\p{N}*_])|~~/gu, "")
    .replace(/^\s*\||\|\s*$/g, "")
    .replace(/\s*\|/g, ",")
    .replace(/\s+/g, " ")
    .trim()
    .toWellFormed();
}
