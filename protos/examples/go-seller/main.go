// Command seller sells one column of a time series, by docs/protocol.md.
package main

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"path/filepath"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"

	pb "peermarket.example/seller/gen/peer/v1"
)

const usage = `usage:
  seller init    HOME -name NAME -address HOST:PORT
  seller trust   HOME CARD
  seller publish HOME -data CSV -column NAME -low X -high Y -epsilon CAP
  seller serve   HOME [-cost MONEY]`

func main() {
	log.SetFlags(0)
	commands := map[string]func(home string, flags *flag.FlagSet, args []string) error{
		"init": initialise, "trust": trust, "publish": publish, "serve": serve,
	}
	if len(os.Args) < 3 || commands[os.Args[1]] == nil {
		log.Fatal(usage)
	}
	flags := flag.NewFlagSet(os.Args[1], flag.ExitOnError)
	if err := commands[os.Args[1]](os.Args[2], flags, os.Args[3:]); err != nil {
		log.Fatal("error: ", err)
	}
}

func initialise(home string, flags *flag.FlagSet, args []string) error {
	name := flags.String("name", "", "the name that other peers see")
	address := flags.String("address", "", "the host:port to listen on")
	flags.Parse(args)
	if !isName(*name) || !isAddress(*address) {
		return errors.New("give a -name of letters and digits, and an -address as host:port")
	}
	for _, folder := range []string{"trusted", "ledger"} {
		if err := os.MkdirAll(filepath.Join(home, folder), 0o700); err != nil {
			return err
		}
	}
	self, err := newIdentity(*name, *address)
	if err != nil {
		return err
	}
	if err := create(filepath.Join(home, "identity.json"), self); errors.Is(err, os.ErrExist) {
		return errors.New("a peer lives in this home already")
	} else if err != nil {
		return err
	}
	return replace(filepath.Join(home, "card.json"), self.Card)
}

func trust(home string, _ *flag.FlagSet, args []string) error {
	if len(args) != 1 {
		return errors.New(usage)
	}
	given, err := readCard(args[0])
	if err != nil {
		return err
	}
	path := filepath.Join(home, "trusted", given.id+".json")
	if held, err := readCard(path); err == nil && held.IssuedAt > given.IssuedAt {
		return errors.New("a later card of this peer is trusted already")
	}
	return replace(path, given.file)
}

func publish(home string, flags *flag.FlagSet, args []string) error {
	data := flags.String("data", "", "a CSV file with a column `time`, in RFC 3339")
	column := flags.String("column", "", "the column for sale, which also names the listing")
	low := flags.Float64("low", 0, "the bottom of the levels: public, so never read off the data")
	high := flags.Float64("high", 0, "the top of the levels, likewise")
	limit := flags.Float64("epsilon", 0, "the cap: the most privacy that a row may lose")
	flags.Parse(args)
	if !isName(*column) || !(-1e300 < *low && *low < *high && *high < 1e300) || !(*limit >= ladder[0]) {
		return errors.New("give a -column, a -low below -high, and an -epsilon of at least 0.5")
	}
	rows, err := readSeries(*data, *column)
	if err != nil {
		return err
	}
	err = create(filepath.Join(home, "draw.json"), newDraw(*column, rows, *low, *high, *limit))
	if errors.Is(err, os.ErrExist) {
		return errors.New("this home has its draw, and a second would spend the privacy again")
	}
	return err
}

func serve(home string, flags *flag.FlagSet, args []string) error {
	cost := flags.Float64("cost", 1, "money per 1,000 rows per unit of ε")
	flags.Parse(args)
	seller := &market{gate: &gate{home: home, seen: map[requestKey]*sighting{}}, cost: *cost}
	if err := load(filepath.Join(home, "identity.json"), &seller.self); err != nil {
		return fmt.Errorf("%w; run init first", err)
	}
	if err := load(filepath.Join(home, "draw.json"), &seller.draw); err != nil {
		return fmt.Errorf("%w; run publish first", err)
	}
	seller.listing, seller.preview = seller.draw.listing(), seller.draw.preview()
	certificate, err := seller.self.tlsCertificate()
	if err != nil {
		return err
	}
	if seller.card, err = verifyCard(seller.self.Card); err != nil {
		return err
	}
	server := grpc.NewServer(
		grpc.Creds(credentials.NewTLS(&tls.Config{
			MinVersion:   tls.VersionTLS12,
			Certificates: []tls.Certificate{certificate},
			ClientAuth:   tls.RequireAnyClientCert,
			VerifyPeerCertificate: func(chain [][]byte, _ [][]*x509.Certificate) error {
				_, err := seller.trusted(chain[0])
				return err
			},
		})),
		grpc.MaxRecvMsgSize(16<<20),
		grpc.MaxConcurrentStreams(16),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 10 * time.Second, PermitWithoutStream: true}),
	)
	pb.RegisterSellerServiceServer(server, seller)
	healthpb.RegisterHealthServer(server, health.NewServer())
	// The port is also the lock that keeps a second daemon off this home's ledger.
	listener, err := net.Listen("tcp", seller.self.Card["address"])
	if err != nil {
		return err
	}
	fmt.Println("Serving", seller.listing.Name, "at", listener.Addr())
	return server.Serve(listener)
}
