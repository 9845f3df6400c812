// Reading another peer's arrays.
import { check } from "./card.js";
import { type Array as WireArray, ElementType } from "./gen/peer/v1/array_pb.js";

const READERS = {
  UINT8: [1, (view: DataView, at: number) => view.getUint8(at)],
  INT64: [8, (view: DataView, at: number) => view.getBigInt64(at, true)],
  FLOAT32: [4, (view: DataView, at: number) => view.getFloat32(at, true)],
  FLOAT64: [8, (view: DataView, at: number) => view.getFloat64(at, true)],
} as const;

export type Element = keyof typeof READERS;

/** The elements in row-major order. */
export function unpack<T extends Element>(
  array: WireArray | undefined,
  element: T,
  shape: number[],
) {
  const [size, read] = READERS[element];
  const length = shape.reduce((product, axis) => product * axis, 1);
  check(array?.elementType === ElementType[element], `an array must hold ${element}`);
  check(
    array.shape.join() === shape.join() && array.data.length === length * size,
    "an array has the wrong shape",
  );
  const view = new DataView(array.data.buffer, array.data.byteOffset, array.data.length);
  const values = Array.from({ length }, (_, index) => read(view, index * size));
  check(
    values.every((value) => Number.isFinite(Number(value))),
    "an array holds NaN or infinity",
  );
  return values as ReturnType<(typeof READERS)[T][1]>[];
}
