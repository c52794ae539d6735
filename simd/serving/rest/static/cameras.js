// Drawing a frame costs the host something, so only pictures on screen are fetched, few at a time.

import { request } from "./api.js";
import { byId, fill, h, syncList, titled } from "./dom.js";
import { isServing } from "./format.js";

const MOST_AT_ONCE = 2;
const MOST_TILES = 24;
const RETRY_MS = 4000;

const pictures = new Set();
let fetching = 0;

export class Picture {
  constructor(id, intervalMs) {
    Object.assign(this, { id, intervalMs, due: 0, serving: false, canvas: h("canvas"), note: h("span") });
    this.canvas.hidden = true;
    this.element = h("div.picture", this.canvas, this.note);
    pictures.add(this);
  }

  update(instance) {
    this.serving = isServing(instance);
    if (!this.serving) this.explain(`No picture: ${instance.state}`);
  }

  explain(text) {
    this.canvas.hidden = true;
    this.note.textContent = this.element.title = text;
  }

  get isOnScreen() {
    const box = this.element.getBoundingClientRect();
    const frame = this.element.closest("section, dialog").getBoundingClientRect();
    return box.width && box.bottom > 0 && box.top < innerHeight && box.right > frame.left && box.left < frame.right;
  }

  async refresh() {
    const started = performance.now();
    this.due = Infinity;
    try {
      const image = await createImageBitmap(await (await request(`instances/${this.id}/frame?format=jpeg`)).blob());
      Object.assign(this.canvas, { width: image.width, height: image.height, hidden: false });
      this.canvas.getContext("2d").drawImage(image, 0, 0);
      image.close();
      this.note.textContent = this.element.title = "";
      // A slow renderer gets longer rests.
      this.due = performance.now() + Math.max(this.intervalMs, 4 * (performance.now() - started));
    } catch (error) {
      if (error.status) this.explain(error.message.replace(/^no frame from .*?\): /, "No picture: "));
      this.due = performance.now() + RETRY_MS;
    }
  }
}

setInterval(() => {
  for (const picture of pictures) if (!picture.element.isConnected) pictures.delete(picture);
  if (document.hidden || !byId("show-cameras").checked) return;
  const due = [...pictures].filter((picture) => picture.serving && picture.due <= performance.now());
  const next = due.filter((picture) => picture.isOnScreen).sort((a, b) => a.due - b.due);
  for (const picture of next.slice(0, MOST_AT_ONCE - fetching)) {
    fetching += 1;
    picture.refresh().finally(() => (fetching -= 1));
  }
}, 100);

// The keyboard reaches the same instances through the table.
export function showWall(instances, selectedId, select) {
  const create = (instance) => {
    const picture = new Picture(instance.id, 1000);
    const tile = h("button.tile", picture.element, h("span.caption.clip"));
    return Object.assign(tile, { picture, tabIndex: -1, onclick: () => select(instance) });
  };
  syncList(byId("wall"), instances.slice(0, MOST_TILES), create, (tile, instance) => {
    tile.classList.toggle("selected", instance.id === selectedId);
    // A callable gets its name only once it has made its env.
    fill(titled(tile, `${instance.env} ${instance.id}`).lastChild, new Text(instance.env));
    tile.picture.update(instance);
  });
}
