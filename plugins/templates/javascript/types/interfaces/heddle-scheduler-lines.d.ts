/// <reference path="./heddle-scheduler-types.d.ts" />
declare module 'heddle:scheduler/lines@0.1.0' {
  /**
   * Puts an ask that has been observed in a line, or moves it, until the ask is removed. The lowest
   * `tier` goes first, then the lowest `key`, and then the oldest job. Any call may do this.
   */
  export function join(ask: AskId, line: number, tier: number, key: number): void;
  /**
   * Starts the line's asks in order until one does not fit, reserves room for that one, and then
   * fills the gaps. It is for `schedule`, and so is the next.
   */
  export function serve(line: number): void;
  /**
   * Starts, in order, all in the line that fits and that this round's reservations allow.
   */
  export function fillGaps(line: number): void;
  export type AskId = import('heddle:scheduler/types@0.1.0').AskId;
}
