// Run the model of a deploy directory on plain ONNX Runtime.
import { readFile } from "node:fs/promises";
import { join } from "node:path";

import {
  addBoxMargin,
  decodeImage,
  decodeWholeFrame,
  getDefaultBox,
  preprocessBox,
  scaleRegions,
} from "./preprocessing.js";

// ONNX Runtime reads this variable when it loads; without it, it sends telemetry to Microsoft.
process.env.ORT_DISABLE_TELEMETRY ??= "1";
const { InferenceSession, Tensor } = await import("onnxruntime-node");

export const readJson = async (path) => JSON.parse(await readFile(path, "utf8"));

async function readLabels(path) {
  const lines = (await readFile(path, "utf8")).trimEnd().split(/\r?\n/);
  return lines.map((line) => (line.startsWith('"') ? JSON.parse(line) : line));
}

/** A `source` is a path or a Buffer with an encoded image. A result is {label, score, scores}. */
export class Classifier {
  #session;
  #config;

  constructor(session, config, labels) {
    this.#session = session;
    this.#config = config;
    this.labels = labels;
  }

  /** Load a deploy directory, and throw unless its test image gets the expected scores. */
  static async load(directory) {
    const classifier = new Classifier(
      await InferenceSession.create(join(directory, "model.onnx")),
      await readJson(join(directory, "preprocessing.json")),
      await readLabels(join(directory, "labels.txt")),
    );
    const expected = await readJson(join(directory, "test-scores.json"));
    const { scores } = await classifier.predict(join(directory, expected.image));
    const error = Math.max(
      ...scores.map((score, index) => Math.abs(score - expected.scores[index])),
    );
    if (!(error <= expected.tolerance)) {
      throw new Error(
        `The scores of ${expected.image} are off by ${error}, over ${expected.tolerance}.`,
      );
    }
    return classifier;
  }

  /** Return the result for a whole frame. */
  async predict(source) {
    const frame = await decodeWholeFrame(source, this.#config);
    const [result] = await this.#classifyBoxes(frame, [getDefaultBox(frame, this.#config)]);
    return result;
  }

  /** Return one result, with a `region` name, per region of a parsed regions.json. */
  async predictRegions(source, document) {
    const frame = await decodeImage(source, this.#config);
    const results = await this.#classifyBoxes(frame, scaleRegions(document, frame));
    return results.map((result, index) => ({ region: document.regions[index].name, ...result }));
  }

  /** Return one result per box of a detector, each {x, y, width, height} in pixels. */
  async predictBoxes(source, boxes) {
    const frame = await decodeImage(source, this.#config);
    const extendedBoxes = boxes.map((box) => addBoxMargin(box, frame, this.#config));
    return this.#classifyBoxes(frame, extendedBoxes);
  }

  async #classifyBoxes(frame, boxes) {
    const { input, output, height, width } = this.#config;
    const results = [];
    for (const box of boxes) {
      const pixels = preprocessBox(frame, box, this.#config);
      const tensor = new Tensor("uint8", pixels, [1, height, width, 3]);
      const outputs = await this.#session.run({ [input]: tensor }, [output]);
      const scores = [...outputs[output].data];
      const score = Math.max(...scores);
      results.push({ label: this.labels[scores.indexOf(score)], score, scores });
    }
    return results;
  }
}
