package main

import (
	"bytes"
	"flag"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"testing"
)

const trials = 100_000

// expect allows seven standard errors, so a right sampler fails under once in a billion runs.
func expect(t *testing.T, what string, rung, hits int, chance float64) {
	t.Helper()
	if due := trials * chance; math.Abs(float64(hits)-due) > 7*math.Sqrt(due*(1-chance))+7 {
		t.Errorf("%s at rung %d: %d times, not about %.0f", what, rung, hits, due)
	}
}

func TestEveryRungIsWithinItsEpsilon(t *testing.T) {
	for _, rows := range []int{2, 600, 5_000, 10_000, maxRows} {
		for rung, c := range channels(rows, 1) {
			ratio := 1 + c.keep*float64(c.k)/(1-c.keep)
			if spent := math.Log(ratio) + levelCost(rows, 1); spent > ladder[rung] {
				t.Errorf("%d rows spend %v at ε = %v", rows, spent, ladder[rung])
			}
		}
	}
}

func TestEachRungIsItsChannelAndFollowsFromTheOneAbove(t *testing.T) {
	rows := make([]row, trials)
	for i := range rows {
		rows[i] = row{int64(i), 11.5}
	}
	d, chain := newDraw("x", rows, 0, levels, 8), channels(trials, 1)
	for rung, c := range chain {
		for code := byte(0); code < c.k; code++ {
			chance := (1 - c.keep) / float64(c.k)
			if code == 11/(levels/c.k) {
				chance += c.keep
			}
			expect(t, "a code", rung, bytes.Count(d.Codes[rung], []byte{code}), chance)
		}
		if rung > 0 {
			below, agreeing := chain[rung-1], 0
			for i, code := range d.Codes[rung] {
				if code/(c.k/below.k) == d.Codes[rung-1][i] {
					agreeing++
				}
			}
			copied := below.keep / c.keep
			expect(t, "agreement with the rung below", rung, agreeing, copied+(1-copied)/float64(below.k))
		}
	}
}

func TestCountsGetDiscreteLaplaceNoise(t *testing.T) {
	const epsilon = 0.45
	random, seen, decay := newDice(), map[int]int{}, math.Exp(-epsilon/2)
	for i := 0; i < trials; i++ {
		seen[random.noisyCount(100, epsilon)-100]++
	}
	for noise := -12; noise <= 12; noise++ {
		expect(t, "noise", noise, seen[noise], (1-decay)/(1+decay)*math.Pow(decay, math.Abs(float64(noise))))
	}
}

func TestSharesAreNoisedAndNothingIsKeptAboveTheCap(t *testing.T) {
	rows := make([]row, 16_000)
	for i := range rows {
		rows[i] = row{int64(i), float64(i % levels)}
	}
	rows[7].value = math.NaN()
	first, second := newDraw("x", rows, 0, levels, 2.5), newDraw("x", rows, 0, levels, 2.5)
	if reflect.DeepEqual(first.Shares, second.Shares) {
		t.Error("two draws have the same shares")
	}
	if len(first.Codes) != 4 || first.Codes[3][7] != empty {
		t.Error("a cap of 2.5 must keep four rungs, with empty cells empty")
	}
}

func TestAHomeIsDrawnOnce(t *testing.T) {
	home := t.TempDir()
	data := filepath.Join(home, "data.csv")
	must(t, os.WriteFile(data, []byte("time,x\n2025-01-01T00:00:00Z,1\n2025-01-01T01:00:00Z,\n"), 0o600))
	run := func(limit string) ([]byte, error) {
		args := []string{"-data", data, "-column", "x", "-high", "2", "-epsilon", limit}
		refused := publish(home, flag.NewFlagSet("", flag.PanicOnError), args)
		content, err := os.ReadFile(filepath.Join(home, "draw.json"))
		must(t, err)
		return content, refused
	}
	first, err := run("1")
	must(t, err)
	if second, err := run("8"); err == nil || !bytes.Equal(first, second) {
		t.Error("a second publish must fail, and leave the draw as it was")
	}
}
